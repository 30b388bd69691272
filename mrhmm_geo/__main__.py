from mrhmm_geo.cli import main

if __name__ == "__main__":  # Dask's worker processes import this module too
    main()
