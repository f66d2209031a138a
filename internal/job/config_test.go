package job

import (
	"log/slog"
	"slices"
	"strings"
	"testing"
	"time"
)

func clearVariables(t *testing.T) {
	for _, v := range variables {
		t.Setenv(v.name, "")
	}
}

func TestFromEnv(t *testing.T) {
	clearVariables(t)
	c, err := FromEnv()
	if err != nil || c.Timeout != 30*time.Second || c.Transports != nil || c.TLS || c.Log.Enabled(t.Context(), slog.LevelInfo) {
		t.Fatalf("the defaults are %+v, %v", c, err)
	}
	for name, value := range map[string]string{
		"TUTTI_TRANSPORT": " TCP, shm,tcp", "TUTTI_TIMEOUT": "Off\r", "TUTTI_TLS": "true", "TUTTI_LOG": "INFO",
		"TUTTI_ADDR": "nonsense", "TUTTI_TOKEN": "secret\n", "TUTTI_PORTS": "5000:5009",
	} {
		t.Setenv(name, value)
	}
	c, err = FromEnv(func(c *Config) { c.Addr = "[::1]:80" })
	if err != nil || c.Timeout != 0 || !slices.Equal(c.Transports, []string{"shm", "tcp"}) || !c.TLS || c.Token != "secret" ||
		c.Addr != "[::1]:80" || c.ports.String() != "5000-5009" || !c.Log.Enabled(t.Context(), slog.LevelInfo) {
		t.Errorf("got %+v, %v", c, err)
	}
}

func TestBadValuesListTheGoodOnes(t *testing.T) {
	for setting, good := range map[string]string{
		"TUTTI_TRANSPORT=udp": "shm, rdma and tcp", "TUTTI_TRANSPORT=,": "shm, rdma and tcp",
		"TUTTI_TIMEOUT=30": "30s", "TUTTI_TIMEOUT=-1s": "or off", "TUTTI_TIMEOUT=1ms": "at least 100ms",
		"TUTTI_TLS=2": "1 for on", "TUTTI_REPRODUCIBLE=maybe": "1 for on", "TUTTI_LOG=loud": "debug, info",
		"TUTTI_PORTS=9-1": "40000-40100", "TUTTI_PORTS=0": "1-65535", "TUTTI_PORTS=1-65536": "1-65535",
		"TUTTI_IFACE=10.0.0.0/33": "10.1.0.0/16", "TUTTI_IFACE=^lo": "eth0",
		"TUTTI_ADDR=node1": "node1:29400", "TUTTI_ADDR=::1:80": "[fd00::1]:29400", "TUTTI_ADDR=a:0": "a port",
		"TUTTI_ADDR=:80": "rank 0's host", "TUTTI_ADDR=@a:80": "rank 0's host", "TUTTI_ADDR=a:1,b:2": "a port",
	} {
		t.Run(setting, func(t *testing.T) {
			clearVariables(t)
			name, value, _ := strings.Cut(setting, "=")
			t.Setenv(name, value)
			_, err := FromEnv()
			requireParts(t, err, name+`="`+value, good)
		})
	}
}

func TestAnUnknownNameIsAWarning(t *testing.T) {
	clearVariables(t)
	t.Setenv("TUTTI_TOKN", "hunter2")
	var log strings.Builder
	if _, err := FromEnv(func(c *Config) { c.Log = slog.New(slog.NewTextHandler(&log, nil)) }); err != nil {
		t.Fatal(err)
	}
	if requireParts(t, log.String(), "WARN", "name=TUTTI_TOKN nearest=TUTTI_TOKEN"); strings.Contains(log.String(), "hunter2") {
		t.Errorf("the value is in the log: %s", &log)
	}
}

func FuzzVariables(f *testing.F) {
	for _, seed := range []string{"tcp,shm", "30s", "off", "1", "a:1,[::1]:1", "1-2", "eth[0-1],::/0", "[", "localhost:65536"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, value string) {
		for _, v := range variables {
			var c Config
			if v.read != nil && v.read(&c, value) == nil && c.Addr == "" {
				if err := c.complete(); err != nil {
					t.Errorf("%s=%q was accepted, but: %v", v.name, value, err)
				}
			}
		}
		if p, err := parseAddr(value); err == nil {
			if again, err := parseAddr(strings.Join(p.targets, ",")); err != nil || !slices.Equal(again.ports, p.ports) {
				t.Errorf("%q has the targets %q, which read as %v, %v", value, p.targets, again.ports, err)
			}
		}
	})
}
