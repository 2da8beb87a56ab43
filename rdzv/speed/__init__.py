"""Making the most of unequal workers, and telling the user what that comes to."""
