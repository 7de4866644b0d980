"""The search on several devices: which layouts enter the field."""
