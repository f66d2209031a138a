package launcher

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

const maxAncestors = 64

// ancestors returns the environments with which this process's parent, grandparent and so on were
// started, as far as they can be read.
func ancestors() []environment {
	var line []environment
	for pid := os.Getppid(); pid > 0 && len(line) < maxAncestors; pid = parentOf(pid) {
		block, err := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid))
		if err != nil {
			break
		}
		variables := map[string]string{}
		for entry := range strings.SplitSeq(string(block), "\x00") {
			name, value, _ := strings.Cut(entry, "=")
			variables[name] = strings.TrimSpace(value)
		}
		line = append(line, func(name string) string { return variables[name] })
	}
	return line
}

// parentOf returns 0 if there is none to be found.
func parentOf(pid int) int {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut(string(status), "\nPPid:")
	field, _, _ := strings.Cut(rest, "\n")
	parent, _ := strconv.Atoi(strings.TrimSpace(field))
	return parent
}
