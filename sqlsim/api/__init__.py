"""The public classes. Their methods validate arguments and delegate to the lower packages."""
