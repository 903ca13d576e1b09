"""Creates and reads run folders, which hold a job's incidents and status."""
