// Package hostfile reads lists of hosts, in the forms that Open MPI, MPICH, Horovod and PBS use.
package hostfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	// MaxSlots is the most ranks on one host. A larger number is more likely a port.
	MaxSlots = 1024
	maxBytes = 16 << 20
)

// Host is a place to run ranks.
type Host struct {
	Name    string // for ssh: a host name, an alias or an address
	User    string // empty for ssh's choice
	Port    int    // 0 for ssh's choice
	Slots   int    // how many ranks it takes
	Counted bool   // Slots was stated, by a number or by repeating the host
}

// ParseList reads lists such as "a:4,b:4".
func ParseList(lists ...string) ([]Host, error) {
	var hosts list
	for item := range strings.SplitSeq(strings.Join(lists, ","), ",") {
		if err := hosts.add(item); err != nil {
			return nil, fmt.Errorf("host %.80q: %w", strings.TrimSpace(item), err)
		}
	}
	return hosts.result()
}

// Read reads a host file.
func Read(path string) ([]Host, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("cannot read the host file: %w", err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxBytes+1))
	if err != nil {
		return nil, fmt.Errorf("cannot read the host file: %w", err)
	}
	hosts, err := parse(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return hosts, nil
}

var lineEnd = regexp.MustCompile(`\r*\n|\r`)

func parse(data []byte) ([]Host, error) {
	if len(data) > maxBytes {
		return nil, fmt.Errorf("it is larger than %d MiB, which no host file is", maxBytes>>20)
	}
	data, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil || bytes.IndexByte(data, 0) >= 0 {
		return nil, errors.New("it is not text; save it as UTF-8")
	}
	var hosts list
	// Files that were joined have byte-order marks in the middle, and DOS ends a file with Ctrl-Z.
	text := strings.TrimSuffix(strings.ReplaceAll(string(data), "\ufeff", ""), "\x1a")
	for i, line := range lineEnd.Split(text, -1) {
		entries, _, _ := strings.Cut(line, "#")
		items := []string{entries}
		if !strings.Contains(entries, "=") { // the value of a keyword may hold commas
			items = strings.Split(entries, ",")
		}
		for _, item := range items {
			if err := hosts.add(item); err != nil {
				return nil, fmt.Errorf("line %d, %.80q: %w", i+1, strings.TrimSpace(line), err)
			}
		}
	}
	return hosts.result()
}

// list gathers hosts in the order of their first mention. The slots of a repeated host add up.
type list struct {
	hosts []Host
	index map[string]int // by name in lower case
}

func (l *list) add(entry string) error {
	if strings.TrimSpace(entry) == "" {
		return nil
	}
	host, err := parseEntry(entry)
	if err != nil {
		return err
	}
	key := strings.ToLower(host.Name)
	i, repeated := l.index[key]
	if !repeated {
		if l.index == nil {
			l.index = map[string]int{}
		}
		l.index[key] = len(l.hosts)
		l.hosts = append(l.hosts, host)
		return nil
	}
	first := &l.hosts[i]
	if first.User != host.User || first.Port != host.Port {
		return fmt.Errorf("%s came before with another user or port; give it the same each time", host.Name)
	}
	first.Slots += host.Slots
	first.Counted = true
	if first.Slots > MaxSlots {
		return fmt.Errorf("that makes %d slots on %s, and the limit is %d", first.Slots, host.Name, MaxSlots)
	}
	return nil
}

// result leaves out hosts of no slots, which is how Open MPI's files spare a head node.
func (l *list) result() (hosts []Host, err error) {
	for _, host := range l.hosts {
		if host.Slots > 0 {
			hosts = append(hosts, host)
		}
	}
	if len(hosts) == 0 {
		err = errors.New("no host with a slot is listed")
	}
	return hosts, err
}
