from .campaign import main

main(prog_name="scripts/fuzz")
