// Package hostfile reads lists of hosts, in the forms that Open MPI, MPICH, Horovod and the schedulers use.
package hostfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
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

// Host is a place to run consecutive ranks. A list may name one several times.
type Host struct {
	Name    string // for ssh: a host name, an alias or an address
	User    string // empty for ssh's choice
	Port    int    // 0 for ssh's choice
	Slots   int    // how many ranks it takes
	Counted bool   // Slots was stated, by a number or by repeating the host
}

// Address is the same for all mentions of one host. Another port or user may lead to another machine or container.
func (h Host) Address() string {
	return fmt.Sprintf("%s@%s %d", h.User, strings.ToLower(h.Name), h.Port)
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

var (
	lineEnd = regexp.MustCompile(`\r*\n|\r`)
	comment = regexp.MustCompile(`(#|//)[^\n]*|(?s:/\*.*?\*/)`)
	// gridEngine matches the line of SGE: a host, its slots, a queue and the cores to bind to.
	gridEngine = regexp.MustCompile(`^\s*(([^\s.@]+)\S*\s+\d+)\s+[^\s@]+@([^\s.]+)\S*(\s+\S+)?\s*$`)
	binding    = regexp.MustCompile(`^\s+(UNDEFINED|<NULL>|\d+,[\d,:]+)$`)
)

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
	text = comment.ReplaceAllStringFunc(lineEnd.ReplaceAllString(text, "\n"), func(comment string) string {
		return " " + strings.Repeat("\n", strings.Count(comment, "\n"))
	})
	for i, line := range strings.Split(text, "\n") {
		items := []string{line}
		if m := gridEngine.FindStringSubmatch(line); m != nil && (strings.EqualFold(m[2], m[3]) || binding.MatchString(m[4])) {
			items = m[1:2]
		} else if !strings.Contains(line, "=") { // the value of a keyword may hold commas
			items = strings.Split(line, ",")
		}
		for _, item := range items {
			if err := hosts.add(item); err != nil {
				return nil, fmt.Errorf("line %d, %.80q: %w", i+1, strings.TrimSpace(line), err)
			}
		}
	}
	return hosts.result()
}

// list gathers hosts in their order.
type list struct {
	hosts    []Host
	mentions map[string]int // by address
	slots    map[string]int // likewise
}

// add takes one entry or, as LSF writes them, several names that may each be followed by a number of slots.
func (l *list) add(text string) error {
	fields := strings.Fields(text)
	if len(fields) > 1 && net.ParseIP(fields[0]) != nil && net.ParseIP(fields[1]) == nil && !digits.MatchString(fields[1]) &&
		!strings.Contains(text, "=") {
		return errors.New("this looks like one host's address and name; keep one of them")
	}
	for len(fields) > 0 {
		n := 1
		if strings.Contains(text, "=") {
			n = len(fields)
		} else if len(fields) > 1 && digits.MatchString(fields[1]) {
			n = 2
		}
		host, err := parseEntry(strings.Join(fields[:n], " "))
		if err == nil {
			err = l.append(host)
		}
		if err != nil {
			return err
		}
		fields = fields[n:]
	}
	return nil
}

func (l *list) append(host Host) error {
	if l.slots == nil {
		l.mentions, l.slots = map[string]int{}, map[string]int{}
	}
	address := host.Address()
	l.mentions[address]++
	if l.slots[address] += host.Slots; l.slots[address] > MaxSlots {
		return fmt.Errorf("that makes %d slots on %s, and the limit is %d", l.slots[address], host.Name, MaxSlots)
	}
	if last := len(l.hosts) - 1; last >= 0 && l.hosts[last].Address() == address {
		l.hosts[last].Slots += host.Slots
	} else {
		l.hosts = append(l.hosts, host)
	}
	return nil
}

// result leaves out hosts of no slots, which is how Open MPI's files spare a head node.
func (l *list) result() (hosts []Host, err error) {
	for _, host := range l.hosts {
		if host.Counted = host.Counted || l.mentions[host.Address()] > 1; host.Slots > 0 {
			hosts = append(hosts, host)
		}
	}
	if len(hosts) == 0 {
		err = errors.New("no host with a slot is listed")
	}
	return hosts, err
}
