"""Input files as page images: PDFs, pictures and folders."""
