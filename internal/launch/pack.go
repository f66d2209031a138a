package launch

import (
	"bytes"
	"crypto/sha256"
	"debug/buildinfo"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tutti/tutti/internal/launch/agent"
)

// chunkSize is the most bytes of a file, or of standard input, in one message.
const chunkSize = 256 << 10

// pack adds a bundle of the program and the named files to the setup. It returns where each of its files is read from.
func pack(setup *agent.Setup, names []string) (sources []string, err error) {
	host, _ := os.Hostname()
	folder := sha256.Sum256([]byte(host + ":" + setup.Dir))
	p := packer{dir: setup.Dir, origins: map[string]string{}}
	p.bundle.Folder = fmt.Sprintf("%.64s-%x", strings.Trim(filepath.Base(setup.Dir), "/"), folder[:8])
	for _, name := range names {
		source, path := p.locate(name)
		if err := p.add(source, path, nil); err != nil {
			return nil, fmt.Errorf("cannot copy %s: %w", name, err)
		}
	}
	if setup.Program, err = p.addProgram(setup.Program); err != nil {
		return nil, err
	}
	setup.Bundle = &p.bundle
	return p.sources, nil
}

type packer struct {
	dir     string
	bundle  agent.Bundle
	sources []string
	origins map[string]string // the source of each path in the bundle
}

// locate returns a name's absolute path, and its path on other hosts: what lies below the current folder keeps its
// place, and anything else is put into that folder.
func (p *packer) locate(name string) (source, path string) {
	if source = filepath.Clean(name); !filepath.IsAbs(source) {
		source = filepath.Join(p.dir, name)
	}
	if path, err := filepath.Rel(p.dir, source); err == nil && filepath.IsLocal(path) {
		return source, path
	}
	return source, filepath.Base(source)
}

// add adds a file, or a folder with all in it. Links are followed; above lists the folders that lead here.
func (p *packer) add(source, path string, above []fs.FileInfo) error {
	if origin, ok := p.origins[path]; ok && origin == source {
		return nil
	} else if ok {
		return fmt.Errorf("it would take the place of %s; rename one", origin)
	}
	info, err := os.Stat(source)
	if err == nil && !info.IsDir() && !info.Mode().IsRegular() {
		err = errNoFile
	}
	if len(above) > 0 && (err == errNoFile || errors.Is(err, fs.ErrNotExist)) {
		return nil // a socket or a dangling link in a folder
	} else if err != nil {
		return err
	}
	if slices.ContainsFunc(above, func(folder fs.FileInfo) bool { return os.SameFile(folder, info) }) {
		return fmt.Errorf("%s links to a folder that holds it", source)
	}
	file, err := agent.Describe(source)
	if err != nil {
		return err
	}
	file.Path, p.origins[path] = path, source
	p.bundle.Files, p.sources = append(p.bundle.Files, file), append(p.sources, source)
	if !info.IsDir() {
		return nil
	}
	entries, err := os.ReadDir(source)
	for _, entry := range entries {
		if err == nil {
			err = p.add(filepath.Join(source, entry.Name()), filepath.Join(path, entry.Name()), append(above, info))
		}
	}
	return err
}

var errNoFile = errors.New("it is neither a file nor a folder")

// addProgram adds the program, and returns the name by which hosts find it. One that is looked up in PATH, such as
// python, rarely works without the rest of its installation, so hosts use their own. A Go program does.
func (p *packer) addProgram(program string) (string, error) {
	found, err := agent.Find(program)
	if !strings.Contains(program, "/") {
		if _, err := buildinfo.ReadFile(found); err != nil {
			return program, nil
		}
	}
	if err != nil {
		return "", err
	}
	source, path := p.locate(found)
	if p.origins[path] == source {
		return "./" + path, nil
	}
	file, err := agent.Describe(source)
	p.bundle.Program, p.sources = &file, append(p.sources, source)
	return source, err
}

// ship sends a host the files that it asks for.
func (l *launcher) ship(conn *agent.Conn) error {
	want, err := agent.Expect[agent.Want](conn)
	if err != nil {
		return err
	}
	for _, index := range want.Files {
		if index < 0 || index >= len(l.sources) {
			return fmt.Errorf("its agent asks for file %d of %d", index, len(l.sources))
		}
		if err := copyFile(chunkWriter{conn}, l.sources[index]); err != nil {
			return err
		}
		conn.Send(agent.Chunk{})
	}
	return nil
}

// checkPlatform fails if the program that would be shipped cannot run on the platform.
func (l *launcher) checkPlatform(platform string) error {
	if !strings.Contains(l.setup.Program, "/") {
		return nil
	}
	built := agent.PlatformOf(l.Command[0])
	if l.setup.Bundle.Program != nil {
		built = agent.PlatformOf(l.setup.Program)
	}
	if built == "" || built == platform {
		return nil
	}
	system, arch, _ := strings.Cut(platform, "/")
	return agent.Failure{Status: agent.StatusNotExecutable, Text: fmt.Sprintf(
		"it is %s, but %s is built for %s; in Go, build with GOOS=%s GOARCH=%s", platform, l.Command[0], built, system, arch)}
}

// chunkWriter sends what is written to it as chunks.
type chunkWriter struct{ conn *agent.Conn }

func (w chunkWriter) Write(p []byte) (int, error) {
	if !w.conn.Send(agent.Chunk{Data: bytes.Clone(p)}) {
		_, err := w.conn.Receive()
		return 0, err
	}
	return len(p), nil
}
