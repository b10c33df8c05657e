"""For episodic methods: data sets, episodes, and the images or features that they are cut from."""
