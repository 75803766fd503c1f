"""The work on one subject, in stages that the batch's engine runs, records and resumes."""
