mode: "twin"
