from cktune.cli.app import run_as_program

if __name__ == "__main__":
    run_as_program()
