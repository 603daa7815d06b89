"""Materialized tables: their catalog, refreshes, schedules and exports."""
