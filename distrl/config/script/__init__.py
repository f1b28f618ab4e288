"""What the calling script has changed in the modules that it imported, and how that reaches the roles."""
