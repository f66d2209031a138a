package kube

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"regexp"
	"strconv"

	goyaml "go.yaml.in/yaml/v2"
	"sigs.k8s.io/yaml"
)

// maxTemplate is more than Kubernetes stores in one object.
const maxTemplate = 2 << 20

// object is a YAML mapping.
type object = map[string]any

// ReadTemplate reads a pod template from YAML or JSON: bare, or as a pod's spec, a Pod, a PodTemplate or a
// workload such as a Job.
func ReadTemplate(path string) (map[string]any, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("cannot read the template: %w", err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxTemplate+1))
	if err != nil {
		return nil, fmt.Errorf("cannot read the template: %w", err)
	}
	template, err := parseTemplate(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return template, nil
}

func parseTemplate(data []byte) (object, error) {
	if len(data) > maxTemplate {
		return nil, fmt.Errorf("it is larger than the %d MiB that Kubernetes would take", maxTemplate>>20)
	}
	if regexp.MustCompile(`^\x{feff}?\s*/[/*]`).Match(data) {
		return nil, errors.New("it begins with a comment that neither JSON nor YAML has; remove that, or begin it with #")
	}
	if line := falseSpace(data); line > 0 {
		return nil, fmt.Errorf("line %d has a no-break space where YAML needs a plain one, as text from a web page often does; retype it", line)
	}
	top, err := onlyDocument(requote(data))
	if err != nil {
		return nil, err
	}
	spec, _ := top["spec"].(object)
	if inner, ok := top["template"].(object); ok {
		top = inner
	} else if inner, ok := spec["template"].(object); ok {
		top = inner
	} else if top["kind"] == "Pod" {
		metadata, _ := top["metadata"].(object)
		maps.DeleteFunc(metadata, func(key string, _ any) bool { return key != "labels" && key != "annotations" })
		maps.DeleteFunc(top, func(key string, _ any) bool { return key == "apiVersion" || key == "kind" || key == "status" })
	} else if top["spec"] == nil && top["metadata"] == nil && top["kind"] == nil {
		top = object{"spec": top}
	}
	for key := range top {
		if key != "metadata" && key != "spec" {
			return nil, fmt.Errorf("a pod template has metadata and spec, but no %q", key)
		}
	}
	return top, nil
}

var (
	noBreakSpace = regexp.MustCompile(`^[ -]*([\w./-]+:)?\x{a0}`)
	blockText    = regexp.MustCompile(`[:-] +[|>][-+\d]*\s*(#.*)?$`)
)

// falseSpace returns the number of the first line that has a no-break space in its indentation or after its key, or 0.
// YAML would make that a part of the key. In a block of text it may well be meant.
func falseSpace(data []byte) int {
	block := -1 // the indentation of the line that has opened such a block
	for i, line := range bytes.Split(data, []byte("\n")) {
		indent := len(line) - len(bytes.TrimLeft(line, " "))
		switch {
		case block >= 0 && (indent > block || len(bytes.TrimSpace(line)) == 0):
		case noBreakSpace.Match(line):
			return i + 1
		case blockText.Match(line):
			block = indent
		default:
			block = -1
		}
	}
	return 0
}

// requote makes JSON into YAML, which lacks two of its escapes: surrogate pairs and the one for a slash.
func requote(data []byte) []byte {
	if !json.Valid(bytes.TrimPrefix(data, []byte("\ufeff"))) {
		return data
	}
	return regexp.MustCompile(`"(?:[^"\\]|\\.)*"`).ReplaceAllFunc(data, func(quoted []byte) []byte {
		var text string
		_ = json.Unmarshal(quoted, &text) // it is valid
		return strconv.AppendQuote(nil, text)
	})
}

// onlyDocument decodes YAML as kubectl does, but refuses to pass over a second document or a repeated key.
func onlyDocument(data []byte) (top object, err error) {
	var documents []any
	decoder := goyaml.NewDecoder(bytes.NewReader(data))
	for {
		var document any
		if err := decoder.Decode(&document); err == io.EOF {
			break
		} else if err != nil {
			return nil, fmt.Errorf("%w; YAML is indented with spaces, never tabs, and has no code fence around it", err)
		} else if document != nil {
			documents = append(documents, document)
		}
	}
	if len(documents) != 1 {
		return nil, fmt.Errorf("it holds %d YAML documents, and must hold one pod template", len(documents))
	}
	err = yaml.UnmarshalStrict(data, &top, func(d *json.Decoder) *json.Decoder { d.UseNumber(); return d })
	if _, ok := errors.AsType[*json.UnmarshalTypeError](err); ok || err == nil && top == nil {
		err = errors.New("it is not a mapping; a pod template has metadata and spec")
	}
	return top, err
}
