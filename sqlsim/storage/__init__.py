"""sqlsim's own tables and their migration."""
