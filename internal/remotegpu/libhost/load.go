// Package libhost makes the calls of package library on NVIDIA's own libraries, in a GPU server's worker.
package libhost

import (
	"cmp"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/tutti/tutti/internal/remotegpu/library"
)

// A Loader loads each library when it is first used. Any goroutine may use it.
type Loader struct {
	// Places are searched before the system's folders. Each holds libraries, or is a Python environment or its site-packages.
	Places []string

	mu      sync.Mutex
	opened  map[*library.Library]uintptr
	symbols sync.Map // addresses, by name
}

// patterns say where a place may have a library.
var patterns = []string{".", "lib", "lib64", "nvidia/*/lib", "lib/python*/*-packages/nvidia/*/lib"}

// find returns "" if no place has the file.
func (l *Loader) find(file string) string {
	for _, place := range l.Places {
		for _, pattern := range patterns {
			if found, _ := fs.Glob(os.DirFS(place), filepath.Join(pattern, file)); len(found) > 0 {
				return filepath.Join(place, found[0])
			}
		}
	}
	return ""
}

// Holds reports whether a place has any of the libraries.
func Holds(place string) bool {
	l := Loader{Places: []string{place}}
	return slices.ContainsFunc(library.Libraries, func(lib *library.Library) bool { return lib.Package != "" && l.find(lib.File) != "" })
}

// open needs the lock.
func (l *Loader) open(lib *library.Library) (uintptr, error) {
	if opened := l.opened[lib]; opened != 0 {
		return opened, nil
	}
	if lib.Needs != nil {
		if _, err := l.open(lib.Needs); err != nil {
			return 0, err
		}
	}
	path := lib.File
	if lib.Package != "" { // the driver is loaded already, and there must be only one
		path = cmp.Or(l.find(lib.File), path)
	}
	opened, err := dlopen(path)
	if err != nil {
		return 0, fmt.Errorf("the GPU server cannot load %s (%w)%s", lib.Name, err, l.advice(lib))
	}
	if l.opened == nil {
		l.opened = map[*library.Library]uintptr{}
	}
	l.opened[lib] = opened
	return opened, nil
}

func (l *Loader) advice(lib *library.Library) string {
	if lib.Package == "" {
		return ""
	}
	return "; install PyPI's " + lib.Package + " in the program's Python environment for --gpu local, or else in one that " +
		"tutti gpu serve --libraries names; it has looked in " + strings.Join(append(slices.Clone(l.Places), "the system's folders"), ", ")
}

// symbol returns the address of a function.
func (l *Loader) symbol(lib *library.Library, name string) (uintptr, error) {
	if addr, ok := l.symbols.Load(name); ok {
		return addr.(uintptr), nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	opened, err := l.open(lib)
	if err != nil {
		return 0, err
	}
	addr, err := dlsym(opened, name)
	if err != nil {
		return 0, fmt.Errorf("the GPU server's copy of %s is too old to have %s%s", lib.Name, name, l.advice(lib))
	}
	l.symbols.Store(name, addr)
	return addr, nil
}
