from attestream_services.cli import main

main()
