package safetensors

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

const (
	fileSuffix  = ".safetensors"
	indexSuffix = fileSuffix + ".index.json"
)

// shardName is that of one of several files of a model, as Hugging Face's libraries write them.
var shardName = regexp.MustCompile(`^(.*-)\d{5}(-of-(\d{5})\.safetensors)$`)

// A model is the tensors of one or more files.
type model struct {
	tensors  map[string]*tensor
	metadata map[string]string
	files    map[string]io.Closer
}

func (m *model) close() {
	for _, file := range m.files {
		file.Close()
	}
}

// add adds a file, an index or a folder.
func (m *model) add(path string) error {
	info, err := os.Stat(path) // first, since opening a pipe would wait for its writer
	switch {
	case err != nil:
		return err
	case info.IsDir():
		return m.addFolder(path)
	case !info.Mode().IsRegular():
		err = errors.New("it is not a plain file")
	case strings.HasSuffix(path, ".json"):
		return m.addIndex(path)
	default:
		err = m.addFile(filepath.Clean(path), info.Size())
	}
	return cannotImport(path, err)
}

func cannotImport(path string, err error) error {
	if err != nil {
		return fmt.Errorf("cannot import %s: %w", path, err)
	}
	return nil
}

func (m *model) addFile(path string, size int64) error {
	if m.files[path] != nil {
		return nil
	}
	source, err := os.Open(path)
	if err != nil {
		return err
	}
	m.files[path] = source
	f, err := parse(source, size)
	if err != nil {
		return err
	}
	f.path = path
	for _, t := range f.tensors {
		if other := m.tensors[t.name]; other != nil {
			return fmt.Errorf("%.80q is in %s too; name the files of one model", t.name, other.file.path)
		}
		m.tensors[t.name] = t
	}
	maps.Copy(m.metadata, f.metadata)
	return nil
}

func (m *model) addIndex(path string) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var index struct {
		Files map[string]string `json:"weight_map"`
	}
	if json.Unmarshal(text, &index) != nil || len(index.Files) == 0 {
		return cannotImport(path, errors.New("it is not an index, whose weight_map names the file of each tensor"))
	}
	for _, name := range slices.Sorted(maps.Keys(index.Files)) {
		file := filepath.Join(filepath.Dir(path), index.Files[name])
		if !filepath.IsLocal(index.Files[name]) || !strings.HasSuffix(file, fileSuffix) {
			return cannotImport(path, fmt.Errorf("%.80q is not a safetensors file in its folder", index.Files[name]))
		} else if err := m.add(file); err != nil {
			return err
		} else if t := m.tensors[name]; t == nil || t.file.path != file {
			return cannotImport(path, fmt.Errorf("%s lacks %.80q", file, name))
		}
	}
	return nil
}

// addFolder adds a folder's index or, if it has none, its files.
func (m *model) addFolder(path string) error {
	entries, err := os.ReadDir(path)
	if err != nil {
		return err
	}
	found := map[string][]string{}
	for _, entry := range entries {
		for _, suffix := range []string{indexSuffix, fileSuffix} {
			if name := entry.Name(); strings.HasSuffix(name, suffix) && name[0] != '.' {
				found[suffix] = append(found[suffix], name)
			}
		}
	}
	switch indexes := found[indexSuffix]; {
	case len(indexes) == 1:
		return m.add(filepath.Join(path, indexes[0]))
	case len(indexes) > 1:
		return cannotImport(path, fmt.Errorf("it has the indexes %s; name one", strings.Join(indexes, " and ")))
	case len(found) == 0:
		return cannotImport(path, errors.New("it has no safetensors file"))
	}
	for _, name := range found[fileSuffix] {
		if match := shardName.FindStringSubmatch(name); match != nil {
			count, _ := strconv.Atoi(match[3])
			own := slices.DeleteFunc(slices.Clone(found[fileSuffix]), func(other string) bool {
				return !strings.HasPrefix(other, match[1]) || !strings.HasSuffix(other, match[2])
			})
			if len(own) < count {
				return cannotImport(path, fmt.Errorf("it has only %d of the %d files like %s", len(own), count, name))
			}
		}
		if err := m.add(filepath.Join(path, name)); err != nil {
			return err
		}
	}
	return nil
}
