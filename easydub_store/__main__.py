from easydub_store.cli import main

main()
