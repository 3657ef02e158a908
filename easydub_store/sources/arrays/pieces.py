from easydub_store.sources.files.finding import find_files as find_files
