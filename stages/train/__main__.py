from stages.core.worker import main

main("train")
