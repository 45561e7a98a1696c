"""One rank's part of a table, behind the `TableStorage` interface."""
