"""The file source, and how it reads and resumes bounded input: regular files and pipes."""
