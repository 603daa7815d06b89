"""The pipeline: source → vectors → pair sums → score → rank. It builds SQL and never connects."""
