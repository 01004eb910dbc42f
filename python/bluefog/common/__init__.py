"""Import paths that programs written for Bluefog use."""
