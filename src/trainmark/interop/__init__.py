"""Other tools' logs and files, in and out."""
