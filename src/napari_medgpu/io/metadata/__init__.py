"""What an image's name and the files beside it say of it."""
