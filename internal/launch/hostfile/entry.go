package hostfile

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Names hold nothing that ssh could take for an option, or that a ProxyCommand's shell could expand.
var (
	hostName  = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.-]*$`)
	userName  = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.@-]*$`)
	digits    = regexp.MustCompile(`^[0-9]+$`)
	separator = regexp.MustCompile(` ?= ?`)
)

// torqueKeyword marks a line of Torque's nodes file, in which a bare word is no host.
var torqueKeyword = regexp.MustCompile(`^(?i:np|gpus|mics|num_node_boards)=`)

// maxName leaves room for the longest host name, with a user and a number of slots.
const maxName = 512

// keywords gives each spelling of a keyword its meaning. Others, such as gpus or binding, are another program's concern.
var keywords = map[string]string{
	"slots": "slots", "slot": "slots", "count": "slots", "cpu": "slots", "cpus": "slots", "np": "slots", "ppn": "slots",
	"max_slots": "max_slots", "slots_max": "max_slots", "max_count": "max_slots", "max_cpu": "max_slots",
	"count_max": "max_slots", "cpu_max": "max_slots",
	"user": "user", "username": "user", "user_name": "user", "port": "port",
}

// settings holds an entry's values by the meaning of their keywords.
type settings map[string]string

// parseEntry reads "[USER@]HOST[:SLOTS] [SLOTS] [KEYWORD=VALUE...]".
func parseEntry(entry string) (Host, error) {
	fields := strings.Split(separator.ReplaceAllString(strings.Join(strings.Fields(entry), " "), "="), " ")
	given := settings{}
	torque := slices.ContainsFunc(fields, torqueKeyword.MatchString)
	for _, field := range fields[1:] {
		if torque && !strings.Contains(field, "=") { // one of the node's properties
			continue
		}
		if err := given.add(field); err != nil {
			return Host{}, err
		}
	}
	name := strings.TrimSuffix(fields[0], ":ts") // Torque's mark for a node that is time-shared
	if len(name) > maxName {
		return Host{}, fmt.Errorf("a name has at most %d characters", maxName)
	}
	if at := strings.LastIndexByte(name, '@'); at >= 0 {
		if err := given.add("user=" + name[:at]); err != nil {
			return Host{}, err
		}
		name = name[at+1:]
	}
	name, err := given.splitName(name)
	if err != nil {
		return Host{}, err
	}
	return given.host(name)
}

// add takes "KEYWORD=VALUE", or a bare number of slots.
func (s settings) add(field string) error {
	keyword, value, ok := strings.Cut(field, "=")
	if !ok && digits.MatchString(field) {
		keyword, value = "slots", field
	} else if !ok {
		return fmt.Errorf("%.40q is not a number of slots; write HOST:4 or HOST slots=4, one host a line", field)
	}
	keyword = strings.ReplaceAll(strings.ToLower(keyword), "-", "_")
	meaning, known := keywords[keyword]
	if !known {
		for _, meant := range []string{"slots", "max_slots", "user", "port"} {
			if isTypo(keyword, meant) {
				return fmt.Errorf("the keyword %.40q is unknown; did you mean %s?", keyword, meant)
			}
		}
		return nil
	}
	if earlier, ok := s[meaning]; ok && earlier != value {
		return fmt.Errorf("%s is both %.40s and %.40s; keep one", meaning, earlier, value)
	}
	s[meaning] = value
	return nil
}

// isTypo reports whether typed is meant, but for one letter that is wrong, missing, added or swapped with the next.
func isTypo(typed, meant string) bool {
	for typed != "" && meant != "" && typed[0] == meant[0] {
		typed, meant = typed[1:], meant[1:]
	}
	for typed != "" && meant != "" && typed[len(typed)-1] == meant[len(meant)-1] {
		typed, meant = typed[:len(typed)-1], meant[:len(meant)-1]
	}
	return len(typed) <= 1 && len(meant) <= 1 || len(meant) == 2 && typed == meant[1:]+meant[:1]
}

// splitName returns the host of "HOST[:SLOTS]", and adds the slots to s.
func (s settings) splitName(text string) (string, error) {
	if isIPv6(text) {
		colon := strings.LastIndexByte(text, ':')
		if _, counted := s["slots"]; !counted && isIPv6(text[:colon]) && digits.MatchString(text[colon+1:]) {
			return "", fmt.Errorf("the last part could be a number of slots; write [%s]%s or [%s]", text[:colon], text[colon:], text)
		}
		return text, nil
	}
	name, slots, hasSlots := strings.Cut(text, ":")
	switch inside, after, closed := strings.Cut(strings.TrimPrefix(text, "["), "]"); {
	case text != "" && text[0] == '[' && closed && isIPv6(inside) && (after == "" || after[0] == ':'):
		name, slots, hasSlots = inside, strings.TrimPrefix(after, ":"), after != ""
	case strings.Count(text, ":") > 1:
		return "", errors.New("there are too many colons; write HOST:SLOTS, or [ADDRESS]:SLOTS for IPv6")
	case closed:
		return "", errors.New("ranges of names are not expanded; list each host (scontrol show hostnames does that)")
	case digits.MatchString(name):
		return "", fmt.Errorf("%.40s is a number and not a host; write HOST:SLOTS", name)
	case !hostName.MatchString(name):
		return "", fmt.Errorf("%.40q is not a host name: those hold letters, digits, dots, dashes and underscores, "+
			"and begin with no dash", name)
	}
	if hasSlots {
		return name, s.add(slots)
	}
	return name, nil
}

func isIPv6(text string) bool {
	address, err := netip.ParseAddr(text)
	return err == nil && address.Is6() && (address.Zone() == "" || hostName.MatchString(address.Zone()))
}

func (s settings) host(name string) (Host, error) {
	host := Host{Name: name, User: s["user"]}
	if _, ok := s["user"]; ok && !userName.MatchString(host.User) {
		return Host{}, fmt.Errorf("%.40q is not a user name", host.User)
	}
	var err error
	if host.Port, err = s.number("port", 0, 65535); err != nil {
		return Host{}, err
	}
	most, err := s.number("max_slots", -1, 1<<30)
	if err != nil {
		return Host{}, err
	}
	if host.Slots, err = s.number("slots", most, MaxSlots); err != nil {
		return Host{}, fmt.Errorf("%w; for an ssh port, write port=N", err)
	}
	switch host.Counted = host.Slots >= 0; {
	case !host.Counted:
		host.Slots = 1
	case host.Slots > MaxSlots:
		return Host{}, fmt.Errorf("max_slots is over %d; add slots=N", MaxSlots)
	case most > 0 && host.Slots > most:
		return Host{}, fmt.Errorf("%d slots are more than its max_slots", host.Slots)
	}
	return host, nil
}

func (s settings) number(meaning string, absent, limit int) (int, error) {
	text, ok := s[meaning]
	if !ok {
		return absent, nil
	}
	n, err := strconv.Atoi(text)
	if err != nil || n < 0 || n > limit {
		return 0, fmt.Errorf("%s is %.40q, and must be a whole number up to %d", meaning, text, limit)
	}
	return n, nil
}
