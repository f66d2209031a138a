package main

import (
	"cmp"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/tutti/tutti/internal/launch"
	"github.com/tutti/tutti/internal/launch/agent"
)

// withPython has Python run a bare script, as torchrun does, and notes the interpreter of a job in Python.
func withPython(job *launch.Job) {
	if script := job.Command[0]; strings.HasSuffix(script, ".py") && !namesInterpreter(script) {
		job.Command = slices.Insert(job.Command, 0, cmp.Or(os.Getenv("PYTHON_EXEC"), "python3"))
		if job.Copy && filepath.IsLocal(script) {
			job.Files = append(job.Files, script)
		}
	}
	if regexp.MustCompile(`^python[\d.]*t?$`).MatchString(filepath.Base(job.Command[0])) {
		job.Python = job.Command[0]
	}
}

// namesInterpreter reports whether a script can be run as a program.
func namesInterpreter(script string) bool {
	path, _ := agent.Find(script)
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	start, _ := io.ReadAll(io.LimitReader(file, 2))
	return string(start) == "#!"
}
