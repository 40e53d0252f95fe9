"""Files: snapshots, and the folder of a bank on disk with its one writer and its readers."""
