"""Names, attributes and coordinates in forms that every store can hold, and back again."""
