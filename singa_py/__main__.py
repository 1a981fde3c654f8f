from singa_py.launch.cli import main

if __name__ == "__main__":
    main()
