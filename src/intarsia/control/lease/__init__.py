"""`intarsia lease`: a command that runs while its lease holds."""
