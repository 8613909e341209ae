"""Jobs over many documents: resumable output folders, batches for Ray Data, and Ray itself."""
