"""The result types of the API, with their formatting and plots. Nothing here runs SQL."""
