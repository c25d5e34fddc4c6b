"""What is asked for, what will run and what ran, as plain data. Nothing here needs torch."""
