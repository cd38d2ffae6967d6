"""What users store: case files, known failures and the config."""
