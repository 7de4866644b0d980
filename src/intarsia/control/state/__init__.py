"""What the state folder holds, and the transactions that change it."""
