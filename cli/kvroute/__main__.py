from kvroute.main import main

main()
