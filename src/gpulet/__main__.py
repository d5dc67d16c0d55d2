from gpulet.cli.main import main

raise SystemExit(main())
