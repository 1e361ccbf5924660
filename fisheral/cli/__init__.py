"""The command line: tables in, tables and pictures out."""
