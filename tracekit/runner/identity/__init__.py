"""What makes a resumed run the same run."""
