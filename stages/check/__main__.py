from stages.check.worker import main

main()
