"""What a plan is judged on, and finding what makes it wrong."""
