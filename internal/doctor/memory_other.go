//go:build !linux

package doctor

func sharedMemory() finding {
	return finding{"none", "ranks of one host use TCP; shared memory needs Linux"}
}

func hugePages() finding { return finding{value: "none"} }
