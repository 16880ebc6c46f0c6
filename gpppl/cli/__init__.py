"""The command line and its table reader."""
