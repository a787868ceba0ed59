"""Fresh interpreters, forks and limits on memory."""
