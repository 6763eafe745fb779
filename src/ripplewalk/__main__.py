from ripplewalk.stream.cli import main

main()
