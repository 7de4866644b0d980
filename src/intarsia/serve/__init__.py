"""`intarsia serve`: artifacts behind the APIs that clients already speak."""
