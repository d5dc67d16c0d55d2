"""What the tests of a real GPU share."""
