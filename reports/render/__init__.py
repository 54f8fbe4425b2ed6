"""One document, three forms. Text from outside is escaped here and nowhere else."""
