"""The speed options. Each works on an unedited cell, and is undone when it ends."""
